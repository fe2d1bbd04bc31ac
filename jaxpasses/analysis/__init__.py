"""Facts about jaxprs. Nothing here rewrites."""
