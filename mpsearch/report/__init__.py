"""The verdict, the page, the tables and the exports."""
