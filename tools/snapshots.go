package tools

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/snapshot"
)

// maxSnapshots and maxRollbacks bound what the model can leave on the disk. Each rollback leaves a log.
const maxSnapshots, maxRollbacks = 32, 256

// A savedSnapshot is a snapshot that the model has taken. The model knows it only by its place in the
// set's list, and so cannot name any other snapshot in the store.
type savedSnapshot struct {
	id        snapshot.ID
	hasMemory bool
}

// snapshotName returns the model's name for the snapshot at an index of the set's list.
func snapshotName(index int) string { return "snapshot-" + strconv.Itoa(index+1) }

type snapshotInput struct {
	FilesOnly bool `json:"files_only,omitempty" jsonschema:"leave out running programs and variables, which is quicker"`
}

// takeSnapshot is the tool snapshot. It runs alone, so it can read s.snapshots without s.mu.
func (s *Set) takeSnapshot(ctx context.Context, sb sandbox.Sandbox, in snapshotInput, r *reply) error {
	if len(s.snapshots) == maxSnapshots {
		return fmt.Errorf("there are %d snapshots, which is the most; "+
			"from here on, save your work with git or in copies", maxSnapshots)
	}
	withMemory := !in.FilesOnly && sb.Info().Capabilities.Persistence == sandbox.Memory
	id, err := sb.Snapshot(ctx, sandbox.SnapshotOptions{Memory: withMemory})
	if err != nil && withMemory && adviceFor(err) == "" {
		return fmt.Errorf("%w\nIt may work with files_only", err)
	}
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.snapshots = append(s.snapshots, savedSnapshot{id, withMemory})
	name := snapshotName(len(s.snapshots) - 1)
	if withMemory {
		r.note("Saved the files, the running programs and the variables as %s.", name)
	} else {
		r.note("Saved the files as %s. A rollback to it ends all programs, and loses the variables.", name)
	}
	return nil
}

type rollbackInput struct {
	Snapshot string `json:"snapshot" jsonschema:"a name that the snapshot tool gave, such as snapshot-1"`
}

// rollBack is the tool rollback. It runs alone, so it can read s.snapshots and s.earlierLogs without s.mu.
func (s *Set) rollBack(ctx context.Context, sb sandbox.Sandbox, in rollbackInput, r *reply) error {
	if len(s.earlierLogs) == maxRollbacks {
		return fmt.Errorf("there have been %d rollbacks, which is the most; from here on, undo your work with git",
			maxRollbacks)
	}
	for i, taken := range s.snapshots {
		if snapshotName(i) != in.Snapshot {
			continue
		}
		next, err := sb.Rollback(ctx, taken.id)
		if err != nil {
			return err
		}
		keepFiles(ctx, next)
		s.mu.Lock()
		s.sb = next
		clear(s.jobs)
		s.earlierLogs = append(s.earlierLogs, sb.Info().Log)
		s.mu.Unlock()
		if taken.hasMemory {
			r.note("The files, the running programs and the variables are as they were at %s.", in.Snapshot)
		} else {
			r.note("The files are as they were at %s. All programs have ended, and the variables are lost.", in.Snapshot)
		}
		return nil
	}
	if len(s.snapshots) == 0 {
		return errors.New("there is no snapshot yet; take one with the snapshot tool")
	}
	return fmt.Errorf("there is no snapshot %.80q; the first is %s, and the latest %s",
		in.Snapshot, snapshotName(0), snapshotName(len(s.snapshots)-1))
}
