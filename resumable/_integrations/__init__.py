"""The plug-ins for other people's trainers, and the one interface through which they use the package."""
