from treevault_app.cli import main

raise SystemExit(main())
