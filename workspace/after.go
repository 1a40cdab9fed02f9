package workspace

import "github.com/sandbox/sandbox/snapshot"

// Snapshot is the guest's whole tree, which outlasts its sandbox.
func (c *Changes) Snapshot() snapshot.ID { return snapshot.ID(c.after) }
