"""The transfer half: it runs jobs on threads, once for each rank."""
