//! Reads the JSON of `kubectl get pods -o json`: the names of the pods that are running.

use serde::Deserialize;

use super::{HostImport, ImportedHost};
use crate::inventory::InventoryError;
use crate::inventory::source::SourceFile;

/// A list, or one of its items.
#[derive(Default, Deserialize)]
#[serde(default)]
struct KubernetesObject {
    kind: String,
    metadata: ObjectMetadata,
    status: PodStatus,
    items: Option<Vec<KubernetesObject>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ObjectMetadata {
    name: String,
    namespace: String,
    deletion_timestamp: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodStatus {
    phase: String,
}

/// In Ansible's JSON, a group named `kind` would be an object and not text.
pub fn is_kubernetes(text: &str) -> bool {
    #[derive(Deserialize)]
    struct ObjectKind {
        kind: String,
    }
    serde_json::from_str::<ObjectKind>(text).is_ok_and(|object| !object.kind.is_empty())
}

pub fn read(source: &SourceFile, import: &mut HostImport) -> Result<(), InventoryError> {
    let bad = |why: String| {
        InventoryError::new(why).with_hint("use `kubectl get pods -n NAMESPACE -o json`")
    };
    let mut object: KubernetesObject =
        serde_json::from_str(&source.text).map_err(|error| bad(error.to_string()))?;
    // The items of the API's own list do not repeat their kind.
    let is_pod_list = object.kind == "PodList";
    let pods = object.items.take().unwrap_or_else(|| vec![object]);
    for KubernetesObject { kind, metadata, status, .. } in &pods {
        if kind != "Pod" && !is_pod_list {
            return Err(bad(format!("it lists a {kind}, which is not a pod")));
        } else if metadata.namespace != pods[0].metadata.namespace {
            return Err(bad("it lists pods of several namespaces, whose names may clash".into()));
        } else if metadata.deletion_timestamp.is_some() {
            import.note(&metadata.name, "left out, as it is being deleted");
        } else if status.phase != "Running" {
            import.note(&metadata.name, &format!("left out, as its phase is {}", status.phase));
        } else {
            import.add(&metadata.name, ImportedHost::default())?;
        }
    }
    Ok(())
}
