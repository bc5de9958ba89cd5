//! What the catalogue holds, and what its writers send.

use serde::{Deserialize, Serialize};

/// Everything on a product's page: six tables, and about 2 KB as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Product {
    pub id: i64,
    pub slug: String,
    pub name: String,
    pub description: String,
    pub price_cents: u32,
    pub brand: Named,
    pub category: Named,
    pub variants: Vec<Variant>,
    pub specifications: Vec<Specification>,
    pub images: Vec<Image>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Named {
    pub id: i64,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Variant {
    pub sku: String,
    pub colour: String,
    pub stock: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Specification {
    pub name: String,
    pub value: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Image {
    pub path: String,
    pub caption: String,
}

/// A product as a list or a basket shows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, sqlx::FromRow)]
pub struct Summary {
    pub id: i64,
    pub slug: String,
    pub name: String,
    pub price_cents: u32,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewProduct {
    pub slug: String,
    pub name: String,
    #[serde(default)]
    pub description: String,
    pub price_cents: u32,
    pub brand_id: i64,
    pub category_id: i64,
}

/// A field that is left out keeps its value.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Changes {
    pub slug: Option<String>,
    pub name: Option<String>,
    pub price_cents: Option<u32>,
}
