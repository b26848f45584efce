"""The processes that compute stages."""
