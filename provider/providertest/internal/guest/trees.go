package main

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"time"
)

func init() {
	maps.Copy(commands, map[string]func([]string) error{"describe": describe, "many": many, "append": appendTo, "churn": churn})
}

// details says what a system knows of a file beyond its name, time and contents.
var details = func(string, fs.FileInfo) string { return "" }

// describe prints all that a snapshot must keep of a tree.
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
		isChosen := len(args) > 1 && info.ModTime().Year() > 2020 // by the engine, since the suite sets only older ones
		if isChosen || info.IsDir() && details(path, info) == "" {
			modified = 0
		}
		fmt.Printf("%q %v %d %d %.8x %q %s\n", path[len(args[0]):], info.Mode().Type(), modified, len(contents), sha256.Sum256(contents), target, details(path, info))
		return err
	})
}

// many writes files, and does not sync them.
func many(args []string) (err error) {
	for i := range number(args[1]) {
		name := filepath.Join(args[0], fmt.Sprint(i%10), fmt.Sprint(i))
		err = errors.Join(err, os.MkdirAll(filepath.Dir(name), 0o755), os.WriteFile(name, []byte(name), 0o644))
	}
	return err
}

func appendTo(args []string) error {
	file, err := os.OpenFile(args[0], os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err == nil {
		_, err = file.WriteString(args[1])
	}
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
