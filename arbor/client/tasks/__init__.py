"""The tasks that a user gives, from a collection, a table or a file."""
