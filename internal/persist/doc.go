// Package persist keeps a sandbox's files and memory beyond its end, whatever ends it.
//
// A sandbox's files are layers: layer 0 is the root, and layer n is its nth mount. Each layer is a lower tree
// from the snapshot store, with the guest's changes over it. The terms are these:
//
//   - A name is a persistent sandbox's name or a volume. One sandbox at a time has its lock.
//   - A save reads the guest's changes, and makes the result the name's new head.
//   - A shortfall is the error of a save that succeeded, but left something out.
//   - A loss is a sentence, stored with a head, that says what the save lacks.
//   - A name's writer mark names the running or dead sandbox that may have newer files than its head.
//   - The journal, in the sandbox's lease, describes the layers and names for another process.
//   - A salvage is a save from what the engine left behind, after the guest has gone.
//   - Recovery is the salvage of each sandbox whose owner has died.
//   - Remains are what an engine left and a salvage could not save. They are kept in unsaved/.
//   - An unowned sandbox runs on, under its terms, after its owner has gone. An adopter takes over its lease.
//   - A reserved name is one that an ephemeral sandbox holds in case it dies.
//
// A [Store] is a manager's part of the state directory, and a [Namespace] one tenant's. A [Sandbox] is the
// persistence of one running sandbox. Saving itself needs no running instance: a layerSet and a source
// of changes are enough, and recovery makes both from a journal.
package persist
