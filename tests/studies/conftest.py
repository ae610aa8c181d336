# A user's project, which test_ray.py copies and runs as a script.
collect_ignore = ["on_cluster"]
