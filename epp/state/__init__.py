"""What a picker keeps in its state folder, so that it outlasts a restart."""
