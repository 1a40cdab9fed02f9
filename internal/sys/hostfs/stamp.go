package hostfs

import (
	"io/fs"
	"time"
)

// A Stamp is the metadata of a file that changes whenever the file's contents do.
type Stamp struct {
	_              struct{} `cbor:",toarray"`
	Size, Modified int64
	// Changed is the inode's change time, which no program can set back. It is zero on a system without one.
	Changed int64
	Inode   uint64
}

// StampOf returns the stamp of the file that info describes. The info must come from package os.
func StampOf(info fs.FileInfo) Stamp {
	s := Stamp{Size: info.Size(), Modified: info.ModTime().UnixNano()}
	s.Changed, s.Inode = changeOf(info)
	return s
}

// SettledBy reports whether any write after the time at would change the stamp. A write in the same tick of the
// filesystem's clock as the last write would not. Without a change time, SettledBy reports false.
func (s Stamp) SettledBy(at time.Time) bool {
	tick := 25 * time.Millisecond
	if s.Changed%int64(time.Second) == 0 {
		tick = 2 * time.Second
	}
	return s.Changed != 0 && time.Unix(0, s.Changed).Add(tick).Before(at)
}
