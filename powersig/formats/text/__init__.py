"""Text in all its dialects. `source`, `cells` and `dialect` serve tables too; the rest reads recordings."""
