"""Looks into the user's objects: what a data set holds, its samplers, its generators and its digest."""
