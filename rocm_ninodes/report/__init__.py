"""What an artist reads about one run of a workflow."""
