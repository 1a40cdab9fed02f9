package catalog

import "os"

// looseSuffix ends the name of the file that marks a snapshot as loose. A snapshot that exists only for a name is loose
// while the name's head is moving to it or away from it. If the process dies then, a collection deletes the snapshot
// unless a head points at it. Otherwise the snapshot, and the key to its memory, would outlive the name's removal.
const looseSuffix = ".loose"

// RecordLoose is like Record, but the snapshot lasts only if [Tx.Advance] or [Tx.Keep] follows.
func (t *Tx) RecordLoose(m Manifest, secrets *Secrets) (Snapshot, error) {
	s, key, err := t.complete(m, secrets)
	if err != nil {
		return s, err
	}
	return s, t.addLoose(s, key)
}

// Keep removes the loose mark of the snapshot id, if any, so that the snapshot stays for the usual retention.
func (t *Tx) Keep(id string) error { return ignoreAbsent(os.Remove(t.file(id, looseSuffix))) }

// addLoose is like add, but marks the snapshot as loose first.
func (t *Tx) addLoose(s Snapshot, key []byte) error {
	t.markLoose(s.ID)
	return t.add(s, key)
}

// markLoose marks the snapshot id as loose, unless it is pinned. A full disk must not fail a save or a removal, so a
// failure is ignored: the snapshot then expires as usual.
func (t *Tx) markLoose(id string) {
	if _, pinned := t.LastUseAndPin(id); IsID(id) && !pinned {
		_ = os.WriteFile(t.file(id, looseSuffix), nil, 0o600)
	}
}

func (t *Tx) isLoose(id string) bool {
	_, err := os.Stat(t.file(id, looseSuffix))
	return err == nil
}
