"""Stand-ins for the Python of other libraries that cannot be traced, or traces badly. A folder for each library."""
