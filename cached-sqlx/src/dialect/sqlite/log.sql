CREATE TABLE IF NOT EXISTS cached_changes (
  id INTEGER PRIMARY KEY,
  made INTEGER NOT NULL DEFAULT ({now}),
  source INTEGER NOT NULL,
  changed TEXT,
  images TEXT
)
