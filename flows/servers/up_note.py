"""The former name of links.py."""

from .links import mlflow_link, mlflow_url

__all__ = ["mlflow_link", "mlflow_url"]
