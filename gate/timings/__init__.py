"""The sections that time something. Each prepares beside the others, and then times within `alone()`."""
