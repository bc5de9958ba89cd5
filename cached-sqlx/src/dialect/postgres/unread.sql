(xid >= '{next}' AND xid < pg_snapshot_xmax(pg_current_snapshot()))
OR xid = ANY (ARRAY(SELECT gap FROM unnest('{{{gaps}}}'::xid8[]) gap WHERE pg_visible_in_snapshot(gap, pg_current_snapshot())))
