"""Reset seeds. Each use has its own range, so evaluation never meets a start that was trained on.

All stay below 2**31, which is ALE's limit.
"""

EVALUATION = range(0, 2**30)
VALIDATION = range(2**30, 2**30 + 2**20)
TRAINING = range(VALIDATION.stop, 2**30 + 2**29)
DEMOS = range(TRAINING.stop, 2**31)
