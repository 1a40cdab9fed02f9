//go:build linux

package supervisor

import (
	"encoding/binary"

	"github.com/sandbox/sandbox/provider"
)

// toGuestIDs turns the host's ids in an entry into the guest's. An id-mapped mount does that for an upper directory,
// but an overlay cannot be id-mapped.
func toGuestIDs(e *provider.Entry, firstID uint32) {
	toGuest := func(id uint32) uint32 {
		if id-firstID < IDs {
			return id - firstID
		}
		return nobody
	}
	e.UID = toGuest(e.UID)
	e.GID = toGuest(e.GID)
	for name, value := range e.Xattrs {
		switch name {
		case "system.posix_acl_access", "system.posix_acl_default":
			aclToGuestIDs(value, toGuest)
		case "security.capability":
			e.Xattrs[name] = capabilityToGuestIDs(value, toGuest)
		}
	}
}

// aclToGuestIDs converts the ids in a POSIX ACL, in place. An ACL is a version, and then entries of a tag, permissions
// and an id.
func aclToGuestIDs(acl []byte, toGuest func(uint32) uint32) {
	const headerSize, entrySize, idAt = 4, 8, 4
	const namedUser, namedGroup = 2, 8
	for at := headerSize; at+entrySize <= len(acl); at += entrySize {
		if tag := binary.LittleEndian.Uint16(acl[at:]); tag == namedUser || tag == namedGroup {
			id := acl[at+idAt:]
			binary.LittleEndian.PutUint32(id, toGuest(binary.LittleEndian.Uint32(id)))
		}
	}
}

// capabilityToGuestIDs converts a file capability of revision 3, which ends with the id of the root user that it holds
// for. If that is the guest's own root, the result has revision 2, which is the same without the id.
func capabilityToGuestIDs(value []byte, toGuest func(uint32) uint32) []byte {
	const revisionAt, rootAt = 3, 20
	if len(value) != rootAt+4 {
		return value
	}
	root := toGuest(binary.LittleEndian.Uint32(value[rootAt:]))
	if root == 0 {
		value[revisionAt] = 2
		return value[:rootAt]
	}
	binary.LittleEndian.PutUint32(value[rootAt:], root)
	return value
}
