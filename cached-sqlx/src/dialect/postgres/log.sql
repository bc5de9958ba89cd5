-- Unlogged, so it is not published. It has no sequence, which would change `lastval()`.
CREATE UNLOGGED TABLE {log} (
  xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
  made timestamptz NOT NULL DEFAULT clock_timestamp(),
  source bigint NOT NULL,
  changed text,
  images text
);
CREATE INDEX ON {log} (xid);
