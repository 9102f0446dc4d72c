"""SQL: the connection, and the table shapes that several services use."""
