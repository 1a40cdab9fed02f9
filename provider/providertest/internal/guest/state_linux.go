package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"net"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

func init() {
	details = linuxDetails
	maps.Copy(commands, map[string]func([]string) error{
		"exotic":  exotic,
		"tally":   tally,
		"ballast": ballast,
		"hold":    hold,
		"tick":    tick,
		"watch":   watch,
	})
}

// linuxDetails describes a file's mode, owner, link count and extended attributes.
func linuxDetails(path string, info fs.FileInfo) string {
	stat := info.Sys().(*syscall.Stat_t)
	text := fmt.Append(nil, info.Mode(), " ", stat.Uid, ":", stat.Gid)
	if !info.IsDir() {
		text = fmt.Append(text, " links=", stat.Nlink)
	}
	buf := make([]byte, 4096)
	size, _ := unix.Llistxattr(path, buf)
	for _, name := range slices.Sorted(strings.SplitSeq(string(buf[:max(size, 0)]), "\x00")) {
		if size, err := unix.Lgetxattr(path, name, buf); err == nil {
			text = fmt.Appendf(text, " %s=%x", name, buf[:size])
		}
	}
	return string(text)
}

// exotic fills the working directory with every kind of file. The arguments "fifo", "owners" and "capabilities" add
// the kinds that not every engine supports.
func exotic(args []string) error {
	write := func(name string, mode fs.FileMode) error {
		if err := os.WriteFile(name, []byte(name), 0o600); err != nil {
			return err
		}
		return os.Chmod(name, mode)
	}
	sparse, err := os.Create("sparse")
	if err != nil {
		return err
	}
	_, err = sparse.WriteAt([]byte("middle"), 4<<20)
	long := time.Date(2001, 2, 3, 4, 5, 6, 789, time.UTC)
	// The steps run in this order, and every failure is reported.
	errs := []error{
		err,
		sparse.Truncate(8 << 20),
		sparse.Close(),
		write("caf\xe9 \n\"-*", 0o644),
		write(".wh.not-a-marker", 0o644),
		write("closed", 0),
		write("dated", 0o640),
		os.Chtimes("dated", long, long),
		os.Mkdir("sticky", 0o777),
		os.Chmod("sticky", 0o777|fs.ModeSticky),
		os.Mkdir("empty", 0o700),
		os.Mkdir("sealed", 0o755),
		write("sealed/inner", 0o444),
		os.Link("sealed/inner", "twin"),
		os.Chmod("sealed", 0o555),
		os.Symlink("/no/where", "dangling"),
		os.Symlink(".", "self"),
		write("setuid", 0o755),
	}
	if slices.Contains(args, "attributes") {
		errs = append(errs, unix.Setxattr("dated", "user.note", []byte("a\x00b"), 0))
		errs = append(errs, unix.Setxattr("empty", "user.empty", []byte("x"), 0))
	}
	if slices.Contains(args, "fifo") {
		errs = append(errs, unix.Mkfifo("pipe", 0o640))
	}
	if slices.Contains(args, "owners") {
		errs = append(errs, os.Chown("setuid", 1234, 4321))
		errs = append(errs, os.Lchown("dangling", 7, 8))
		errs = append(errs, os.Chown("empty", 1234, 1234))
	}
	if slices.Contains(args, "capabilities") {
		errs = append(errs, write("capable", 0o755))
		errs = append(errs, unix.Setxattr("capable", "security.capability", []byte(netBindService), 0))
	}
	errs = append(errs, os.Chmod("setuid", 0o755|fs.ModeSetuid)) // last, because Chown clears the bit
	return errors.Join(errs...)
}

// tally answers each connection with its process id, its count of connections, and the next number from a random
// generator in its own memory. SIGUSR1 reseeds the generator.
func tally(args []string) error {
	reseed := make(chan os.Signal, 1)
	signal.Notify(reseed, unix.SIGUSR1)
	listener, err := net.Listen("tcp", args[0])
	if err != nil {
		return err
	}
	conns := make(chan net.Conn)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			conns <- conn
		}
	}()
	fmt.Println("start")
	count := 0
	generator := rand.NewPCG(1, 2)
	for {
		select {
		case <-reseed:
			seed := make([]byte, 8)
			if _, err := unix.Getrandom(seed, 0); err != nil {
				return err
			}
			generator.Seed(binary.NativeEndian.Uint64(seed), 0)
			fmt.Println("reseeded")
		case conn := <-conns:
			count++
			fmt.Fprint(conn, os.Getpid(), count, generator.Uint64())
			conn.Close()
		}
	}
}

// ballast holds so many random bytes, and answers each connection to an address with their checksum.
func ballast(args []string) error {
	size, err := strconv.Atoi(args[1])
	if err != nil {
		return err
	}
	held := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(held) // it never fails
	listener, err := net.Listen("tcp", args[0])
	if err != nil {
		return err
	}
	fmt.Println("start")
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		fmt.Fprintln(conn, crc32.ChecksumIEEE(held))
		conn.Close()
	}
}

// hold keeps a connection to itself, a lock and a deleted file, and uses them once its input ends.
func hold([]string) error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	client, dialErr := net.Dial("tcp", listener.Addr().String())
	server, acceptErr := listener.Accept()
	locked, lockErr := os.Create("/tmp/locked")
	deleted, err := os.Create("/tmp/deleted")
	if err := errors.Join(dialErr, acceptErr, lockErr, err); err != nil {
		return err
	}
	fmt.Fprint(deleted, "deleted ")
	fmt.Fprint(client, "sent ")
	if err := unix.Flock(int(locked.Fd()), unix.LOCK_EX); err != nil {
		return err
	}
	if err := os.Remove(deleted.Name()); err != nil {
		return err
	}
	fmt.Println("start")
	_, _ = io.Copy(io.Discard, os.Stdin)
	again, err := os.Open(locked.Name())
	if err != nil {
		return err
	}
	if unix.Flock(int(again.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		fmt.Fprint(client, "locked")
	}
	client.Close()
	_, err = io.Copy(os.Stdout, io.MultiReader(io.NewSectionReader(deleted, 0, 100), struct{ io.Reader }{server}))
	// Closing these two only now keeps the garbage collector from closing them earlier.
	lockedErr := locked.Close()
	listenerErr := listener.Close()
	return errors.Join(err, lockedErr, listenerErr)
}

// tick prints a numbered line every few milliseconds, for ever.
func tick([]string) error {
	for i := 0; ; i++ {
		fmt.Println("start", i)
		time.Sleep(5 * time.Millisecond)
	}
}
