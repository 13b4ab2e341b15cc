"""Running a job on Ray: connecting, placement, Ray Data and Ray Train."""
