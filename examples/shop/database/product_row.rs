//! Reads the row that `product.sql` gives.

use serde::de::DeserializeOwned;
use sqlx::sqlite::SqliteRow;
use sqlx::{FromRow, Result, Row};

use crate::model::{Named, Product};

impl FromRow<'_, SqliteRow> for Product {
    fn from_row(row: &SqliteRow) -> Result<Self> {
        Ok(Self {
            id: row.try_get("id")?,
            slug: row.try_get("slug")?,
            name: row.try_get("name")?,
            description: row.try_get("description")?,
            price_cents: row.try_get("price_cents")?,
            brand: Named { id: row.try_get("brand_id")?, name: row.try_get("brand")? },
            category: Named { id: row.try_get("category_id")?, name: row.try_get("category")? },
            variants: json_list(row, "variants")?,
            specifications: json_list(row, "specifications")?,
            images: json_list(row, "images")?,
        })
    }
}

fn json_list<T: DeserializeOwned>(row: &SqliteRow, column: &str) -> Result<Vec<T>> {
    serde_json::from_str(row.try_get(column)?).map_err(|error| sqlx::Error::Decode(error.into()))
}
