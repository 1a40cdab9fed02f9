package tree

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// An owner mark records the guest's owner of a file on a host that lacks the privilege to change the real owner.
//
// A regular file or a directory has its mark in the extended attribute [OwnerAttribute]. Linux allows no such
// attribute on a symbolic link, a FIFO or a socket, so those have it in their access time. Both stay with a file when
// it is renamed, linked or copied up by an overlay. A file without a mark belongs to the guest's root.

// OwnerAttribute holds "UID:GID". It is not one of a guest's own attributes.
const OwnerAttribute = "user.sandbox.owner"

const (
	// firstSecond is the access time of a mark for user 0. It is in the year 2242, because a filesystem that is mounted
	// with relatime leaves alone a time in the future. With any user added, ext4 and XFS can still store it.
	firstSecond = 1 << 33

	// MaxMarkedGID is the highest group that fits in the nanoseconds of an access time.
	MaxMarkedGID = 999_999_999
)

// An OwnerMarkReader is an engine's instance that can say whether its guest sees the marked owners.
type OwnerMarkReader interface {
	ReadsOwnerMarks() bool
}

// An Owner is a user and a group of the guest. The zero value is root.
type Owner struct{ UID, GID uint32 }

// Value returns what [OwnerAttribute] is set to.
func (o Owner) Value() []byte { return fmt.Appendf(nil, "%d:%d", o.UID, o.GID) }

// OwnerFromValue parses a value of [OwnerAttribute]. It reports false if value is empty or malformed.
func OwnerFromValue(value []byte) (Owner, bool) {
	user, group, _ := strings.Cut(string(value), ":")
	uid, uidErr := strconv.ParseUint(user, 10, 32)
	gid, gidErr := strconv.ParseUint(group, 10, 32)
	if uidErr != nil || gidErr != nil {
		return Owner{}, false
	}
	return Owner{uint32(uid), uint32(gid)}, true
}

// AccessTime returns the mark for a file that cannot have [OwnerAttribute].
func (o Owner) AccessTime() time.Time {
	return time.Unix(firstSecond+int64(o.UID), int64(min(o.GID, MaxMarkedGID)))
}

// OwnerFromAccessTime reads what [Owner.AccessTime] returned. It reports false for an ordinary time.
func OwnerFromAccessTime(t time.Time) (Owner, bool) {
	uid := t.Unix() - firstSecond
	if uid < 0 || uid >= 1<<32 {
		return Owner{}, false
	}
	return Owner{uint32(uid), uint32(t.Nanosecond())}, true
}
