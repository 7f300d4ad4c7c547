"""Where tasks and actors run: on a Ray cluster, or on threads of this process."""
