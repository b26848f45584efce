"""MLflow's runs and registry, as a record of what the workspace holds."""
