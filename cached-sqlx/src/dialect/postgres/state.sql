-- One row. The log may lack what `pruned` sees, and will lack what `next` sees.
CREATE UNLOGGED TABLE {state} (
  home text NOT NULL,
  born timestamptz NOT NULL,
  pruned pg_snapshot NOT NULL,
  next pg_snapshot NOT NULL,
  due timestamptz NOT NULL,
  resume_at xid8
);
