"""Start and reach the Prefect and MLflow servers."""
