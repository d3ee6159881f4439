"""`heddle-serve`. Only `settings` may be imported without the extra `serve`."""
