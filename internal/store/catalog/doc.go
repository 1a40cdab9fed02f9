// Package catalog keeps a snapshot store's directory, and moves snapshots to and from remote stores. Package snapshot
// shows a catalog to users, and package sandbox fills one.
//
// # In the local store
//
//   - A manifest describes a snapshot, and refers to trees of package merkle. A snapshot's id is its manifest's hash.
//   - A name is that of a sandbox or a volume. A save is a snapshot that was made for a name, and the name's head is
//     the file that points at its last save. A claim is one process's sole right to a name.
//   - A checkout is a tree unpacked as a directory, for use as an overlay's lower layer.
//   - Memory is sealed: see package sealed. Its key is stored under the master key.
//   - A collection deletes expired snapshots, and then the objects and checkouts that nothing needs. A pin protects a
//     snapshot from collection, and a hold protects a tree. A loose snapshot is collected unless a name has it.
//
// # In a remote store, or bucket
//
//   - A bundle is a file of objects, and a shelf is a directory of bundles. See bundles.go.
//   - A cover is a snapshot's id, manifest and encrypted key, followed by the names of its bundles. An archive starts
//     with a cover too.
//   - Announcements and condemnations keep pushes and collections from harming each other. See announce.go.
//   - A shared name has its head in the bucket, and a lease is one machine's sole right to that name. See lease.go.
package catalog
