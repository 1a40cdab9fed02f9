package catalog

import "os"

// looseSuffix is that of a mark on a snapshot which exists only for a holder, such as a name, while
// the holder is taking it or leaving it. If the process dies then, a collection deletes it unless a name
// has it. Otherwise it would outlast its sandbox's removal, with the key to its memory.
const looseSuffix = ".loose"

// RecordLoose is like Record, but the snapshot lasts only if [Tx.Advance] or [Tx.Keep] follows.
func (t *Tx) RecordLoose(m Manifest, secrets *Secrets) (Snapshot, error) {
	s, key, err := t.complete(m, secrets)
	if err != nil {
		return s, err
	}
	return s, t.addLoose(s, key)
}

// Keep leaves a snapshot to retention, if it was loose.
func (t *Tx) Keep(id string) error { return ignoreAbsent(os.Remove(t.file(id, looseSuffix))) }

func (t *Tx) addLoose(s Snapshot, key []byte) error {
	t.markLoose(s.ID)
	return t.add(s, key)
}

// markLoose does not fail a save or a removal for a full disk, since retention takes what it misses.
func (t *Tx) markLoose(id string) {
	if _, pinned := t.Standing(id); IsID(id) && !pinned {
		_ = os.WriteFile(t.file(id, looseSuffix), nil, 0o600)
	}
}

func (t *Tx) isLoose(id string) bool {
	_, err := os.Stat(t.file(id, looseSuffix))
	return err == nil
}
