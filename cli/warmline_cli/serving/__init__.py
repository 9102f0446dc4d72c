"""Running the services in a process."""
