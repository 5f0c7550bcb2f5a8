"""The networks of the supervised recipes, built from bilateral filters."""
