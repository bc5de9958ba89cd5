SELECT {epoch}, (SELECT made FROM cached_changes WHERE id = {last}), @@global.auto_increment_increment;
SELECT id, source, changed, images, made FROM cached_changes FORCE INDEX (PRIMARY) WHERE {unread} ORDER BY id LIMIT {limit}
