"""Write log.csv beside this file: a made-up export of six heated tanks, as a spreadsheet saves it.

Each operator steers towards a wrong idea of the best temperature, and none very steadily.
"""

from pathlib import Path

import numpy as np
import pandas as pd

BEST = {"syrup": 60.0, "sauce": 70.0}  # °C
TANKS, BATCHES, MINUTES = 6, 25, 40


def batch(tank, day, generator):
    product, habit = generator.choice(list(BEST)), generator.normal(-3, 5)
    temperature, start = generator.uniform(45, 65), pd.Timestamp("2026-03-01 06:00")
    for minute in range(MINUTES):
        error = BEST[product] + habit - temperature
        heater = np.clip(45 + 4 * error + generator.normal(0, 15), 0, 100)
        before = temperature
        temperature += 0.06 * heater - 0.06 * (temperature - 20) + generator.normal(0, 0.2)
        yield {
            "Time": start + pd.Timedelta(days=day, minutes=minute),
            "Tank": f"T{tank}",
            "Product": product,
            "Temperature": before,
            "Heater": heater,
            "Margin": 10 - abs(temperature - BEST[product]) - 0.01 * heater,
        }


generator = np.random.default_rng(0)
rows = [r for day in range(BATCHES) for tank in range(TANKS) for r in batch(tank, day, generator)]
table = pd.DataFrame(rows).sort_values("Time").round(dict.fromkeys(list(rows[0])[3:], 2))
table.to_csv(Path(__file__).with_name("log.csv"), sep=";", decimal=",", index=False)
