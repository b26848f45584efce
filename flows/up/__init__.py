"""`demoflow up`: the two UIs, deployments and schedules."""
