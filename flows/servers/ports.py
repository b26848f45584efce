"""Where the servers listen by default."""

PORTS = {"prefect": 4200, "mlflow": 5000}
