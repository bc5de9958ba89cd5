-- One statement, so one round trip and one snapshot. Every step is a seek by primary key.
SELECT p.id, p.slug, p.name, p.description, p.price_cents,
    p.brand_id, b.name AS brand, p.category_id, c.name AS category,
    (
        SELECT json_group_array(json_object('sku', sku, 'colour', colour, 'stock', stock))
        FROM variants WHERE product_id = p.id
    ) AS variants,
    (
        SELECT json_group_array(json_object('name', s.name, 'value', s.value))
        FROM specifications s WHERE product_id = p.id
    ) AS specifications,
    (
        SELECT json_group_array(json_object('path', path, 'caption', caption))
        FROM images WHERE product_id = p.id
    ) AS images
FROM products p
JOIN brands b ON b.id = p.brand_id
JOIN categories c ON c.id = p.category_id
WHERE p.id = ?
