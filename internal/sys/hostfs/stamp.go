package hostfs

import (
	"io/fs"
	"time"
)

// A Stamp changes whenever a file's contents do.
type Stamp struct {
	_              struct{} `cbor:",toarray"`
	Size, Modified int64
	// Changed is a time that no program can set back, or zero if there is none to trust.
	Changed int64
	Inode   uint64
}

// StampOf takes what [os.Stat] gives.
func StampOf(info fs.FileInfo) Stamp {
	s := Stamp{Size: info.Size(), Modified: info.ModTime().UnixNano()}
	s.Changed, s.Inode = changeOf(info)
	return s
}

// SettledBy reports whether a write after the given time would change the stamp,
// which one within the same tick of the filesystem's clock does not. Without a time to trust, none would.
func (s Stamp) SettledBy(at time.Time) bool {
	tick := 25 * time.Millisecond
	if s.Changed%int64(time.Second) == 0 {
		tick = 2 * time.Second
	}
	return s.Changed != 0 && time.Unix(0, s.Changed).Add(tick).Before(at)
}
