//go:build linux

package supervisor

import (
	"encoding/json"
	"errors"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/localsock"
	"github.com/sandbox/sandbox/provider"
)

// This file is the supervisor's part in outliving an owner. adopt.go is the owners' part.

// An estate is what a supervisor keeps for its next owner.
type estate struct {
	// mu guards the rest, which is nil until the first owner has asked the supervisor to stay.
	mu       sync.Mutex
	files    map[string]*os.File
	listener *net.UnixListener
}

// keep answers a request to keep files, which have the given names. From then on an adopter can connect.
func (s *supervisor) keep(names []string, files []*os.File) (err error) {
	e := &s.estate
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(names) != len(files) || e.listener != nil {
		return errors.New("the supervisor got a malformed request to keep files")
	}
	e.files = map[string]*os.File{}
	for i, name := range names {
		e.files[name] = files[i]
	}
	e.listener, err = localsock.Listen("unix", filepath.Join(s.Work, adoptionSocket))
	return err
}

// serveOwners serves the first owner, and then each adopter. It returns when the sandbox is to end.
func (s *supervisor) serveOwners() {
	s.serve(controlFD)
	for {
		control := s.awaitAdopter()
		if control == nil {
			return
		}
		s.serve(int(control.Fd()))
		control.Close()
	}
}

// awaitAdopter stands in for an owner that has gone, and returns the control socket of the next. It returns nil if
// there are no terms, or none came in time.
func (s *supervisor) awaitAdopter() (control *os.File) {
	e := &s.estate
	e.mu.Lock()
	defer e.mu.Unlock()
	var terms Terms
	if e.listener == nil || ReadRecord(s.Work, termsFile, &terms) != nil {
		return nil
	}
	unowned := provider.Unowned{Since: time.Now()}
	unowned.Until = terms.End(unowned.Since)
	_ = WriteRecord(s.Work, unownedFile, unowned) // on a full disk, only the log's times are less exact
	_ = e.listener.SetDeadline(unowned.Until)     // if that fails, so does the wait

	for {
		standIn := s.startStandIn(terms)
		conn, err := localsock.Accept(e.listener)
		if _, noTerms := os.Stat(filepath.Join(s.Work, termsFile)); err != nil || noTerms != nil { // as after Reclaim
			withdrawTerms(s.Work)
			e.listener.Close()
			unowned.Until = time.Now()
			_ = WriteRecord(s.Work, unownedFile, unowned)
			standIn.dismissGuest()
			return nil
		}
		standIn.stop()
		if control, err := s.handOver(conn); err == nil {
			os.Remove(filepath.Join(s.Work, unownedFile))
			return control
		}
	}
}

// A bequest is the supervisor's one message to an adopter. It comes with a descriptor for each of Files.
type bequest struct {
	// Version is the supervisor's, which says what its requests mean.
	Version int      `json:"version"`
	Files   []string `json:"files"`
}

// handOver sends the estate to an adopter, and returns the adopter's connection as a blocking file.
func (s *supervisor) handOver(conn *net.UnixConn) (*os.File, error) {
	defer conn.Close()
	files := maps.Clone(s.estate.files)
	limiterEnd, err := s.connectLimiter()
	if err != nil {
		return nil, err
	}
	if limiterEnd != nil {
		defer limiterEnd.Close()
		files[keptLimiter] = limiterEnd
	}
	message := bequest{Version: version, Files: slices.Sorted(maps.Keys(files))}
	var fds []int
	for _, name := range message.Files {
		fds = append(fds, int(files[name].Fd()))
	}
	text, err := json.Marshal(message)
	if err != nil {
		return nil, err
	}
	if _, _, err := conn.WriteMsgUnix(text, unix.UnixRights(fds...), nil); err != nil {
		return nil, err
	}
	control, err := conn.File()
	if err != nil {
		return nil, err
	}
	return control, unix.SetNonblock(int(control.Fd()), false)
}
