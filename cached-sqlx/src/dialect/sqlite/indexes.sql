WITH tables (owner) AS MATERIALIZED (
  SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0
), parts (owner, rank, key, place, name, is_unique) AS (
  SELECT owner, 0, '', pk, c.name, 1 FROM tables, pragma_table_info(owner) c WHERE pk
  UNION ALL SELECT owner, 1, l.name, seqno, i.name, l."unique" FROM tables, pragma_index_list(owner) l, pragma_index_info(l.name) i
  UNION ALL SELECT owner, 2, 'foreign ' || id, seq, "from", 0 FROM tables, pragma_foreign_key_list(owner)
)
SELECT '"' || replace(owner, '"', '""') || '"', key, name, CASE WHEN is_unique THEN '1' END FROM parts ORDER BY owner, rank, key, place
