"""Sections of the dashboard's pages, one module per page or group of views."""
