SELECT {epoch}, (SELECT CAST(made AS TEXT) FROM cached_changes WHERE id = {last}), '1', NULL, NULL
UNION ALL
SELECT * FROM (
  SELECT CAST(id AS TEXT), CAST(source AS TEXT), changed, images, CAST(made AS TEXT)
  FROM cached_changes WHERE id >= {next} ORDER BY id LIMIT {limit}
)
