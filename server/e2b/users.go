package e2b

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/moby/sys/user"

	"github.com/sandbox/sandbox"
)

const (
	maxPath        = 8 << 10
	maxAccountFile = 256 << 10
	maxAccountName = 256
	// accountsMaxAge is the least time between two routine reads of the accounts, since each read is logged.
	accountsMaxAge = time.Second
)

// accounts caches the guest's users and groups. They are read again when an account is not found.
type accounts struct {
	// mu guards the fields below.
	mu     sync.Mutex
	users  []user.User
	groups []user.Group
	// read is when the files were last read.
	read time.Time
}

// readAccountFile returns the start of a file in the guest. A file that cannot be read counts as empty, and
// then users and groups are shown as numbers.
func (inst *instance) readAccountFile(ctx context.Context, name string) io.Reader {
	var text []byte
	if file, err := inst.Files().As("0").Open(ctx, name); err == nil {
		text, _ = io.ReadAll(io.LimitReader(file, maxAccountFile))
		file.Close()
	}
	return bytes.NewReader(text)
}

// lookUpAccounts calls find with the cached accounts. If find reports false, lookUpAccounts reads the accounts
// and calls find once more, provided that the cache is older than accountsMaxAge or ignoreAge is set.
func (inst *instance) lookUpAccounts(ctx context.Context, ignoreAge bool, find func(*accounts) bool) {
	a := &inst.accounts
	a.mu.Lock()
	defer a.mu.Unlock()
	if !find(a) && (ignoreAge || time.Since(a.read) > accountsMaxAge) {
		a.users, _ = user.ParsePasswd(inst.readAccountFile(ctx, "/etc/passwd"))
		a.groups, _ = user.ParseGroup(inst.readAccountFile(ctx, "/etc/group"))
		a.read = time.Now()
		find(a)
	}
}

// ownersOf returns the names of a file's owner and group, or their numbers if they have no names.
func (inst *instance) ownersOf(ctx context.Context, info sandbox.FileInfo) (owner, group string) {
	inst.lookUpAccounts(ctx, false, func(a *accounts) bool {
		isOwner := func(u user.User) bool { return u.Uid == info.UID && len(u.Name) <= maxAccountName }
		if i := slices.IndexFunc(a.users, isOwner); i >= 0 {
			owner = a.users[i].Name
		}
		isGroup := func(g user.Group) bool { return g.Gid == info.GID && len(g.Name) <= maxAccountName }
		if i := slices.IndexFunc(a.groups, isGroup); i >= 0 {
			group = a.groups[i].Name
		}
		return owner != "" && group != ""
	})
	return cmp.Or(owner, strconv.Itoa(info.UID)), cmp.Or(group, strconv.Itoa(info.GID))
}

// account returns the user that the call names, or else the sandbox's default user.
func (c call) account(ctx context.Context) (found user.User, _ error) {
	name, _, _ := strings.Cut(cmp.Or(c.user, c.Info().User, "0"), ":")
	c.lookUpAccounts(ctx, c.user != "", func(a *accounts) bool {
		i := slices.IndexFunc(a.users, func(u user.User) bool { return u.Name == name || strconv.Itoa(u.Uid) == name })
		if i >= 0 {
			found = a.users[i]
		}
		return i >= 0
	})
	if found.Name == "" && c.user == "" { // the default user may be a number that has no account
		_, group, _ := strings.Cut(c.Info().User, ":")
		found.Uid, _ = strconv.Atoi(name)
		found.Gid, _ = strconv.Atoi(group)
	}
	if found.Name == "" && c.user != "" {
		if err := c.Err(); err != nil { // the accounts could not be read, since the sandbox has ended
			return found, err
		}
		return found, fmt.Errorf("%w: %.64q", sandbox.ErrUnknownUser, c.user)
	}
	return found, nil
}

// resolve returns the absolute path for name. A relative path starts in the home of the user that the call
// names, or else in the sandbox's directory.
func (c call) resolve(ctx context.Context, name string) (string, error) {
	if len(name) > maxPath {
		return "", badRequest("a path may have %d bytes", maxPath)
	}
	if path.IsAbs(name) {
		return path.Clean(name), nil
	}
	rest, isAtHome := strings.CutPrefix(name+"/", "~/")
	if c.user == "" && !isAtHome {
		return path.Join(c.Info().Dir, name), nil
	}
	account, err := c.account(ctx)
	return path.Join("/", cmp.Or(account.Home, c.Info().Dir), rest), err
}

// files returns the sandbox's files as root sees them. As in E2B, a call's user decides only who owns the files
// that the call makes. Any client can name root in any case.
func (c call) files() sandbox.Files { return c.Files().As("0") }

// create calls work, which makes name and its parents, and gives the paths that were missing to the call's user.
func (c call) create(ctx context.Context, name string, work func() error) error {
	owner, err := c.account(ctx)
	if err != nil {
		return err
	}
	var missing []string
	for ; owner.Uid != 0 && name != "/"; name = path.Dir(name) {
		if _, err := c.files().Lstat(ctx, name); !errors.Is(err, fs.ErrNotExist) {
			break
		}
		missing = append(missing, name)
	}
	err = work()
	for _, made := range missing { // even after a failure, some of the paths may exist
		if chownErr := c.files().Chown(ctx, made, owner.Uid, owner.Gid); !errors.Is(chownErr, fs.ErrNotExist) {
			err = cmp.Or(err, chownErr)
		}
	}
	return err
}

// giveToUser makes the call's user the owner of a file that another has owned.
func (c call) giveToUser(ctx context.Context, name string) error {
	owner, err := c.account(ctx)
	if err != nil {
		return err
	}
	if info, err := c.files().Lstat(ctx, name); err != nil || info.UID == owner.Uid || !info.Mode.IsRegular() {
		return err
	}
	return c.files().Chown(ctx, name, owner.Uid, owner.Gid)
}

// makeDirs makes dir and its parents for the call's user.
func (c call) makeDirs(ctx context.Context, dir string) error {
	return c.create(ctx, dir, func() error { return c.files().Mkdir(ctx, dir, 0) })
}
