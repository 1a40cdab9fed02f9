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
	// accountsLast is how long what was read stands, since each read is recorded.
	accountsLast = time.Second
)

// accounts are the guest's users and groups. They are read again when one is not found.
type accounts struct {
	mu     sync.Mutex
	users  []user.User
	groups []user.Group
	read   time.Time
}

func (g *guest) readAccountFile(ctx context.Context, name string) io.Reader {
	var text []byte
	if file, err := g.Files().As("0").Open(ctx, name); err == nil { // without it, there are only numbers
		text, _ = io.ReadAll(io.LimitReader(file, maxAccountFile))
		file.Close()
	}
	return bytes.NewReader(text)
}

// lookUp calls find, which reports success, once more if the accounts may have changed.
func (g *guest) lookUp(ctx context.Context, isUrgent bool, find func(*accounts) bool) {
	a := &g.accounts
	a.mu.Lock()
	defer a.mu.Unlock()
	if !find(a) && (isUrgent || time.Since(a.read) > accountsLast) {
		a.users, _ = user.ParsePasswd(g.readAccountFile(ctx, "/etc/passwd"))
		a.groups, _ = user.ParseGroup(g.readAccountFile(ctx, "/etc/group"))
		a.read = time.Now()
		find(a)
	}
}

func (g *guest) ownersOf(ctx context.Context, info sandbox.FileInfo) (owner, group string) {
	g.lookUp(ctx, false, func(a *accounts) bool {
		if i := slices.IndexFunc(a.users, func(u user.User) bool { return u.Uid == info.UID && len(u.Name) <= maxAccountName }); i >= 0 {
			owner = a.users[i].Name
		}
		if i := slices.IndexFunc(a.groups, func(g user.Group) bool { return g.Gid == info.GID && len(g.Name) <= maxAccountName }); i >= 0 {
			group = a.groups[i].Name
		}
		return owner != "" && group != ""
	})
	return cmp.Or(owner, strconv.Itoa(info.UID)), cmp.Or(group, strconv.Itoa(info.GID))
}

func (c call) account(ctx context.Context) (found user.User, _ error) {
	name, _, _ := strings.Cut(cmp.Or(c.user, c.Info().User, "0"), ":")
	c.lookUp(ctx, c.user != "", func(a *accounts) bool {
		i := slices.IndexFunc(a.users, func(u user.User) bool { return u.Name == name || strconv.Itoa(u.Uid) == name })
		if i >= 0 {
			found = a.users[i]
		}
		return i >= 0
	})
	if found.Name == "" && c.user == "" { // an id need have no name
		_, group, _ := strings.Cut(c.Info().User, ":")
		found.Uid, _ = strconv.Atoi(name)
		found.Gid, _ = strconv.Atoi(group)
	}
	if found.Name == "" && c.user != "" {
		return found, cmp.Or(c.Err(), fmt.Errorf("%w: %.64q", sandbox.ErrUnknownUser, c.user))
	}
	return found, nil
}

// resolve starts a relative path in the home of the user that was named, or else in the sandbox's directory.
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

// files are root's, as in E2B, where the user says only who owns what is made. Any client can name root.
func (c call) files() sandbox.Files { return c.Files().As("0") }

// create runs work, which makes name and its parents, and gives those that were missing to the user.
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
	for _, made := range missing { // even after a failure, some may be there
		if chownErr := c.files().Chown(ctx, made, owner.Uid, owner.Gid); !errors.Is(chownErr, fs.ErrNotExist) {
			err = cmp.Or(err, chownErr)
		}
	}
	return err
}

func (c call) makeDirs(ctx context.Context, dir string) error {
	return c.create(ctx, dir, func() error { return c.files().Mkdir(ctx, dir, 0) })
}
