"""MLflow's runs and registry, as a mirror of the workspace."""
