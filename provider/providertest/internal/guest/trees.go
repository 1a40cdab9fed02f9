package main

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"time"
)

func init() {
	maps.Copy(commands, map[string]func([]string) error{
		"describe": describe,
		"many":     many,
		"append":   appendTo,
		"churn":    churn,
	})
}

// details describes what a system knows of a file besides its name, time and contents. Linux replaces the function.
var details = func(string, fs.FileInfo) string { return "" }

// describe prints all that a snapshot must keep of a tree. With a second argument it leaves out the times that the
// engine chose.
func describe(args []string) error {
	return filepath.Walk(args[0], func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		var contents []byte
		var target string
		switch info.Mode().Type() {
		case 0:
			contents, err = os.ReadFile(path)
		case fs.ModeSymlink:
			target, err = os.Readlink(path)
		}
		modified := info.ModTime().UnixNano()
		// The suite sets only older times, so a recent time is one that the engine chose.
		skipTime := len(args) > 1 && info.ModTime().Year() > 2020
		if skipTime || info.IsDir() && details(path, info) == "" {
			modified = 0
		}
		fmt.Printf("%q %v %d %d %.8x %q %s\n", path[len(args[0]):], info.Mode().Type(), modified, len(contents),
			sha256.Sum256(contents), target, details(path, info))
		return err
	})
}

// many writes the given number of files under a directory, and does not sync them.
func many(args []string) error {
	for i := range mustAtoi(args[1]) {
		name := filepath.Join(args[0], fmt.Sprint(i%10), fmt.Sprint(i))
		if err := os.MkdirAll(filepath.Dir(name), 0o755); err != nil {
			return err
		}
		if err := os.WriteFile(name, []byte(name), 0o644); err != nil {
			return err
		}
	}
	return nil
}

// appendTo appends a text to a file, and creates the file if it is missing.
func appendTo(args []string) error {
	file, err := os.OpenFile(args[0], os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	_, err = file.WriteString(args[1])
	return err
}

// churn adds a byte to two files in turn, for ever, so at any one moment they differ by at most one.
func churn(args []string) error {
	var files [2]*os.File
	for i := range files {
		var err error
		if files[i], err = os.Create(args[i]); err != nil {
			return err
		}
	}
	fmt.Println("start")
	for i := 0; ; i++ {
		if _, err := files[i%2].WriteString("x"); err != nil {
			return err
		}
		time.Sleep(50 * time.Microsecond)
	}
}
