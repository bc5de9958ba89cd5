WITH keys (owner, name, columns, is_unique) AS (
  SELECT indrelid, indexrelid::regclass::text, (indkey::int2[])[:indnkeyatts - 1], indisunique FROM pg_index
  UNION ALL SELECT conrelid, 'foreign ' || conname, conkey, false FROM pg_constraint WHERE contype = 'f'
)
SELECT format('%I.%I', nspname, relname), name, attname, CASE WHEN is_unique THEN 1 END
FROM keys
JOIN pg_class c ON c.oid = owner
JOIN pg_namespace n ON n.oid = relnamespace
CROSS JOIN unnest(columns) WITH ORDINALITY AS part (number, place)
LEFT JOIN pg_attribute ON attrelid = owner AND attnum = number
WHERE nspname = ANY ({schemas}) AND NOT relispartition
ORDER BY 1, cardinality(columns), name COLLATE "C", place
